# The API, the worker and metering. Build it from the root of the checkout:
#   docker build -f deploy/Dockerfile .
# The base may be any Debian-like image with Python 3.11 or newer and its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS dependencies
# Installed for a project with no code, so that most upgrades keep this layer.
COPY LICENSE constraints.txt pyproject.toml /usr/share/gardu/
RUN cd /usr/share/gardu && touch README.md \
    && python3 -m venv /opt/gardu \
    && /opt/gardu/bin/pip install --no-cache-dir --constraint constraints.txt '.[server]' \
    && /opt/gardu/bin/pip uninstall --yes gardu
# A new volume takes its owner and mode from the folder that it covers.
RUN groupadd --gid 10001 gardu \
    && useradd --uid 10001 --gid gardu --home-dir /var/lib/gardu --shell /usr/sbin/nologin gardu \
    && install -d -o gardu -g gardu -m 700 /var/lib/gardu
ENV PATH=/opt/gardu/bin:$PATH PYTHONUNBUFFERED=1 GARDU_DATA_DIR=/var/lib/gardu

FROM dependencies AS package
COPY . /src
RUN pip install --no-cache-dir --no-deps --prefix /staged /src

FROM dependencies
COPY --from=package /staged /opt/gardu
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/gardu
EXPOSE 8470
CMD ["gardu", "api", "--host", "0.0.0.0"]
