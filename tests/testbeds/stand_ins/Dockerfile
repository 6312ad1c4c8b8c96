# Each stage does as much of an official image's documented job as docker-compose.yml relies on.

FROM stand-in-debian AS stand-in-redis
USER redis
CMD ["redis-server"]

FROM stand-in-debian AS stand-in-postgres
ENV PATH=/usr/lib/postgresql/15/bin:/usr/bin PGDATA=/var/lib/postgresql/data
RUN install -d -o postgres -m 700 $PGDATA /run/postgresql
COPY postgres.sh /
USER postgres
STOPSIGNAL SIGINT
CMD ["bash", "/postgres.sh"]

FROM stand-in-debian AS stand-in-caddy
ENV XDG_CONFIG_HOME=/config XDG_DATA_HOME=/data
# The official image has BusyBox's.
COPY wget.py /usr/bin/wget
CMD ["caddy", "run", "--config", "/etc/caddy/Caddyfile", "--adapter", "caddyfile"]

FROM stand-in-python AS stand-in-base
ARG WHEELS_HOST
ENV PATH=/usr/sbin:/usr/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=http://$WHEELS_HOST/ \
    PIP_TRUSTED_HOST=$WHEELS_HOST
