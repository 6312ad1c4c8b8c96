# The control plane, with TLS (profile `tls`) and this machine's GPUs (`agent`); see docs/operators/deploy.md.
#   cp .env.example .env    # and set the two passwords in it
#   docker compose up --build --wait
#   docker compose exec api gardu admin bootstrap
name: gardu

x-service: &service
  restart: unless-stopped
  logging:
    driver: local # Unlike the default, it rotates.

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gardu: &gardu
  <<: [*service, *confined]
  image: gardu:local
  pull_policy: never # `migrate` builds it.
  init: true
  env_file: .env
  environment:
    GARDU_DATA_DIR: /var/lib/gardu
    GARDU_DATABASE_URL: postgresql://gardu@postgres/gardu
    # Outside the URL it needs no escaping.
    PGPASSWORD: &postgres-password ${POSTGRES_PASSWORD:?set it in .env; see .env.example}
    GARDU_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env; see .env.example}@redis/0
    GARDU_METRICS_ADDRESS: 0.0.0.0:9470 # Never publish it.
    GARDU_PUBLIC_URL: ${GARDU_PUBLIC_URL:-${DOMAIN:+https://${DOMAIN}}}
    # Docker gives the proxy an address from one of these.
    FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-10.0.0.0/8,172.16.0.0/12,192.168.0.0/16}
  volumes:
    - data:/var/lib/gardu # By default, the store and the encryption key.
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-probe: &probe
  interval: 5s
  timeout: 10s
  retries: 6
  start_period: 2m

# Not urllib, which would follow the proxy variables that Docker may pass in.
x-get: &get |
  import http.client, sys
  server = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
  server.request("GET", sys.argv[2])
  sys.exit(server.getresponse().status != 200)

services:
  postgres:
    <<: *service
    image: ${POSTGRES_IMAGE:-postgres:15-bookworm}
    environment:
      POSTGRES_USER: gardu
      POSTGRES_DB: gardu
      POSTGRES_PASSWORD: *postgres-password
    shm_size: 256m
    stop_grace_period: 1m
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *probe
      # Over TCP: on the first start, a temporary server already answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=gardu]

  redis:
    <<: *service
    image: ${REDIS_IMAGE:-redis:7.2-bookworm}
    environment:
      REDISCLI_AUTH: &redis-password ${REDIS_PASSWORD:?set it in .env; see .env.example}
    # Nothing is saved: Redis carries only wake-ups, and the database can repeat them.
    command: [redis-server, --save, "", --requirepass, *redis-password]
    healthcheck:
      <<: *probe
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  migrate:
    <<: *gardu
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim-bookworm}
    command: [gardu, admin, migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *gardu
    command: [gardu, api, --host, 0.0.0.0]
    stop_grace_period: 40s # Answers in flight get 25 s.
    ports:
      - ${API_ADDRESS:-127.0.0.1}:${API_PORT:-8470}:8470
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, *get, "8470", /readyz]

  worker:
    <<: *gardu
    command: [gardu, worker]
    healthcheck: &loops-turn
      <<: *probe
      test: [CMD, python, -c, *get, "9470", /healthz]

  metering:
    <<: *gardu
    command: [gardu, metering]
    healthcheck: *loops-turn

  proxy:
    <<: [*service, *confined]
    profiles: [tls]
    image: ${CADDY_IMAGE:-caddy:2-alpine}
    cap_add: [NET_BIND_SERVICE] # The official image's program does not start without it.
    environment:
      DOMAIN: ${DOMAIN:-localhost}
      TLS: ${CERTIFICATE:+tls ${CERTIFICATE}}
      APPS: ${GARDU_APP_DOMAIN:+import apps}
      APP_DOMAIN: ${GARDU_APP_DOMAIN:-localhost}
      APP_CERTIFICATE: ${APP_CERTIFICATE:-internal}
    ports: ["80:80", "443:443", "443:443/udp"]
    networks: [default, jobs]
    volumes:
      - ./deploy/Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    depends_on:
      api: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8470/readyz"]

  # It gets none of the server's settings, and not its network: its jobs are strangers' code.
  agent:
    <<: *service
    profiles: [agent]
    build:
      context: .
      dockerfile: deploy/job.Dockerfile
      args:
        BASE_IMAGE: ${AGENT_BASE_IMAGE:-nvidia/cuda:13.0.3-devel-ubuntu24.04}
        EXTRAS: ${AGENT_EXTRAS:-agent train recipes serve}
    command: [gardu, agent, --runtime=sandbox, --data-dir=/var/lib/gardu-agent]
    hostname: ${AGENT_NAME:-local}
    environment:
      GARDU_URL: http://proxy:8470
      GARDU_JOIN_TOKEN: ${AGENT_TOKEN:-}
      HOME: /var/lib/gardu-agent
      NVIDIA_VISIBLE_DEVICES: all
      no_proxy: proxy
    user: 10002:10002
    init: true
    cap_drop: [ALL]
    security_opt:
      - no-new-privileges:true
      # Docker's defaults forbid the user namespace and the /proc that bubblewrap makes for a job.
      - seccomp=unconfined
      - apparmor=unconfined
      - systempaths=unconfined
    stop_grace_period: 15m # Its jobs' grace periods, and then their outputs.
    networks: [jobs]
    volumes:
      - agent:/var/lib/gardu-agent
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    depends_on:
      proxy: {condition: service_healthy}
    healthcheck:
      <<: *probe
      # It has a connection (state 01) to port 8470 (2116).
      test: [CMD, grep, -q, ":2116 01 ", /proc/net/tcp]

networks:
  jobs:

volumes:
  postgres:
  data:
  certificates:
  agent:
