# The default image for jobs: CUDA, torch, the recipes and the agent. Build it from the root of the checkout:
#   docker build -f deploy/job.Dockerfile .
# The base may be any Debian-like image whose python3 is 3.11 or newer. Torch's wheels bring their
# own CUDA libraries. Only DeepSpeed needs this one's compiler; without it, `-base-` is enough.
ARG BASE_IMAGE=nvidia/cuda:13.0.3-devel-ubuntu24.04

FROM ${BASE_IMAGE} AS dependencies
# NCCL needs the RDMA libraries for InfiniBand and RoCE, and torch.compile needs a compiler.
# An agent that runs from this image keeps its jobs apart with bubblewrap.
# A base that reaches no package mirror goes without them, and must bring Python itself.
RUN if apt-get update --error-on=any; then \
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
            bubblewrap ca-certificates g++ ibverbs-providers libibverbs1 librdmacm1 \
            python3-dev python3-venv; \
    else \
        echo "No package mirror: this image will lack the RDMA libraries and a compiler." >&2; \
    fi \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/gardu
# NVIDIA's images ask for every GPU of the machine, even in a container that was given none.
ENV PATH=/opt/gardu/bin:$PATH PYTHONUNBUFFERED=1 NVIDIA_VISIBLE_DEVICES=void

# For a build from wheels of your own.
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ARG EXTRAS="agent train recipes serve"
COPY constraints.txt pyproject.toml /usr/share/gardu/
RUN cd /usr/share/gardu \
    && python -c 'import sys, tomllib; \
project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = (line for name in sys.argv[1:] for line in project["optional-dependencies"][name]); \
print(*project["dependencies"], *extras, sep="\n")' $EXTRAS | grep -v '^gardu' >requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

FROM dependencies AS package
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
COPY . /src
RUN pip install --no-cache-dir --no-deps --prefix /staged /src

FROM dependencies
# For docker-compose.yml's agent, whose new volume takes this owner.
RUN install -d -o 10002 -g 10002 -m 700 /var/lib/gardu-agent
COPY --from=package /staged /opt/gardu
