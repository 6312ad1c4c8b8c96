"""Finds volumes, for a customer and for a job that is being submitted."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Select, func, select

from gardu.messages import Message
from gardu.spec.job import READ_ONLY, JobSpec
from gardu_server.core.errors import Invalid, Refusal
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import scoped
from gardu_server.storage.models import Space, Volume
from gardu_server.storage.volumes import billing, files


class Missing(Refusal):
    """A 404 with a sentence of its own."""

    STATUS, CODE = 404, "not_found"


class Needs(NamedTuple):
    volumes: list[str]  # As in a spec, with those that its recipe reads.
    ids: list[str]
    region: str | None


def undeleted(org_id: str) -> Select[Volume]:
    return scoped(Volume, org_id).where(Volume.name.is_not(None))


def named(tx: Tx, org_id: str, name: str) -> Volume:
    name = name.strip().lower()
    volume = tx.scalar(undeleted(org_id).filter_by(name=name))
    if volume is None:
        raise Missing(Message("storage.no_volume", name=name[:70], hint=_hint(tx, org_id, name)))
    return volume


def _hint(tx: Tx, org_id: str, name: str) -> Message:
    names = [str(volume.name) for volume in tx.scalars(undeleted(org_id))]
    if similar := difflib.get_close_matches(name[:70], names, n=1):
        return Message("storage.did_you_mean", name=similar[0])
    return Message("storage.how_to_create")


def needs_of(tx: Tx, org_id: str, spec: JobSpec) -> Needs:
    # For each volume's name: the field that names it, and its entry in the spec's form.
    entries = {entry.removesuffix(READ_ONLY): ("volumes", entry) for entry in spec.volumes}
    places = spec.recipe.places() if spec.recipe else {}
    for option, place in places.items():
        if place.volume:
            entries.setdefault(place.volume, (f"recipe.{option}", place.volume + READ_ONLY))
    found, region = {}, spec.region
    for name, (field, _) in entries.items():
        volume = tx.scalar(undeleted(org_id).filter_by(name=name))
        if volume is None:
            raise Invalid(
                field, Message("storage.unknown_volume", name=name, hint=_hint(tx, org_id, name))
            )
        region = region or volume.region
        if region != volume.region:
            problem = Message(
                "storage.wrong_region", name=name, region=volume.region, job_region=region
            )
            raise Invalid(field, problem, code="wrong_region")
        found[name] = volume
    for option, place in places.items():
        # With `after`, an earlier job may yet write it.
        if place.volume and not spec.after and not _has_path(tx, found[place.volume], place.path):
            problem = Message("storage.unknown_path", path=place.path, volume=place.volume)
            raise Invalid(f"recipe.{option}", problem)
    listed = [entry for _, entry in entries.values()]
    return Needs(listed, [volume.id for volume in found.values()], region)


def _has_path(tx: Tx, volume: Volume, path: str) -> bool:
    return bool(tx.scalar(select(files.at(volume, path=path).exists())))


def require_usable(tx: Tx, spec: JobSpec, volume_ids: Sequence[str]) -> None:
    """Under the organisation's lock, which deleting a volume takes too."""
    for entry, volume_id in zip(spec.volumes, volume_ids, strict=True):
        volume = tx.get_one(Volume, volume_id, populate_existing=True)
        if volume.name is None:
            raise Invalid("volumes", Message("storage.volume_just_deleted", name=entry))
        if not entry.endswith(READ_ONLY):
            space = tx.get_one(Space, volume.space_id)
            billing.require_allowed(tx, space, billing.used_bytes(tx, space))


def total_bytes(tx: Tx, volume_ids: Sequence[str], job_ids: Sequence[str]) -> int:
    """Of these volumes, and of these jobs' stored checkpoints."""
    which = Volume.id.in_(volume_ids) | Volume.job_id.in_(job_ids)
    return int(tx.scalar(select(func.sum(Volume.size_bytes)).where(which)) or 0)
