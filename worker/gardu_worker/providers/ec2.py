"""EC2 instances, which join through their user data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from gardu.messages import Message, message_of
from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import NO_CAPACITY, Machine, ProviderRequest
from gardu_worker.providers import bootstrap
from gardu_worker.providers.base import ProviderError, StartFailed

_TAG = "gardu:machine"
_ALIVE = ("pending", "running")
_NOT_ENDED = (*_ALIVE, "stopping", "stopped")
_FULL = ("InsufficientInstanceCapacity", "InstanceLimitExceeded", "VcpuLimitExceeded")
_UNLISTED_SECONDS = 180  # A new instance can take minutes to show in a search.


class Ec2Provider:
    def __init__(self, config: ProviderConfig, settings: Settings) -> None:
        self._spec, self._ec2 = config.spec, config.spec["ec2"]
        keys = {f"aws_{name}": value for name, value in config.credentials.items()}
        with _as_provider_error():
            self._client = boto3.Session(region_name=self._ec2["aws_region"], **keys).client(
                "ec2",
                endpoint_url=self._ec2.get("endpoint_url"),
                config=Config(connect_timeout=10, read_timeout=30, retries={"mode": "standard"}),
            )

    def create(self, request: ProviderRequest) -> None:
        if self._instances(request.machine.id):
            self.check(request)
            return
        with _as_provider_error():
            try:
                self._client.run_instances(**self._launch_parameters(request))
            except ClientError as error:
                # An earlier try made it, with another join token, and it is not listed yet.
                if error.response["Error"]["Code"] != "IdempotentParameterMismatch":
                    raise

    def check(self, request: ProviderRequest) -> bool:
        instances = self._instances(request.machine.id)
        if not instances and request.age_seconds > _UNLISTED_SECONDS:
            raise StartFailed(Message("fleet.instance_gone"))
        for instance in instances:
            state = instance["State"]["Name"]
            if state not in _ALIVE:
                reason = instance.get("StateReason", {}).get("Message", Message("fleet.no_reason"))
                raise StartFailed(Message("fleet.instance_ended", state=state, reason=reason))
        return False

    def destroy(self, machine: Machine) -> None:
        if ids := [instance["InstanceId"] for instance in self._instances(machine.id, _NOT_ENDED)]:
            with _as_provider_error():
                self._client.terminate_instances(InstanceIds=ids)

    def machines(self) -> list[Machine]:
        tags = (tag for found in self._instances("gardu-*", _NOT_ENDED) for tag in found["Tags"])
        return [Machine(tag["Value"], {}) for tag in tags if tag["Key"] == _TAG]

    def _instances(self, machine_id: str, states: tuple[str, ...] = ()) -> list[dict[str, Any]]:
        filters = [{"Name": f"tag:{_TAG}", "Values": [machine_id]}]
        filters += [{"Name": "instance-state-name", "Values": list(states)}] if states else []
        with _as_provider_error():
            pages = self._client.get_paginator("describe_instances").paginate(Filters=filters)
            return list(pages.search("Reservations[].Instances[]"))

    def _launch_parameters(self, request: ProviderRequest) -> dict[str, Any]:
        ec2 = self._ec2
        tags = [
            {"Key": _TAG, "Value": request.machine.id},
            {"Key": "Name", "Value": request.names[0]},
        ]
        parameters = {
            "ClientToken": request.machine.id,
            "ImageId": ec2["image_id"],
            "InstanceType": ec2["instance_type"],
            "MinCount": 1,
            "MaxCount": 1,
            "UserData": bootstrap.start(self._spec, request),
            "TagSpecifications": [
                {"ResourceType": kind, "Tags": tags} for kind in ("instance", "volume")
            ],
            "InstanceInitiatedShutdownBehavior": "terminate",
            # One hop keeps the metadata service from containers that have a network of their own.
            "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
            "SubnetId": ec2.get("subnet_id"),
            "SecurityGroupIds": ec2["security_group_ids"],
            "KeyName": ec2.get("key_name"),
            "Placement": "placement_group" in ec2 and {"GroupName": ec2["placement_group"]},
            "BlockDeviceMappings": "disk_gib" in ec2 and self._root_disk(),
        }
        return {name: value for name, value in parameters.items() if value}

    def _root_disk(self) -> list[dict[str, Any]]:
        images = self._client.describe_images(ImageIds=[self._ec2["image_id"]])["Images"]
        disk = {"VolumeSize": self._ec2["disk_gib"], "VolumeType": "gp3"}
        disk |= {"DeleteOnTermination": True, "Encrypted": True}
        return [{"DeviceName": image["RootDeviceName"], "Ebs": disk} for image in images]


@contextmanager
def _as_provider_error() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if error.response["Error"]["Code"] in _FULL:
            raise StartFailed(message_of(error), NO_CAPACITY) from None
        raise ProviderError(message_of(error)) from None
    except BotoCoreError as error:
        raise ProviderError(message_of(error)) from None
