# The control plane. GPU machines join it from outside, with `gardu agent`.
#   cp .env.example .env    # and set the two passwords in it
#   docker compose up --build --wait
#   docker compose exec api gardu admin bootstrap
name: gardu

x-service: &service
  restart: unless-stopped
  logging:
    driver: local # Unlike the default, it rotates.

x-gardu: &gardu
  <<: *service
  image: gardu:local
  pull_policy: never # `migrate` builds it.
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: .env
  environment:
    GARDU_DATA_DIR: /var/lib/gardu
    GARDU_DATABASE_URL: postgresql://gardu@postgres/gardu
    # Outside the URL it needs no escaping.
    PGPASSWORD: &postgres-password ${POSTGRES_PASSWORD:?set it in .env; see .env.example}
    GARDU_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env; see .env.example}@redis/0
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-probe: &probe
  interval: 5s
  timeout: 10s
  retries: 6
  start_period: 2m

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
    volumes:
      - data:/var/lib/gardu
    healthcheck:
      <<: *probe
      test:
        - CMD
        - python
        - -c
        # Not urllib, which would follow the proxy variables that Docker may pass in.
        - |
          from http.client import HTTPConnection
          api = HTTPConnection("127.0.0.1", 8470)
          api.request("GET", "/readyz")
          raise SystemExit(api.getresponse().status != 200)

  worker:
    <<: *gardu
    command: [gardu, worker]
    volumes:
      - data:/var/lib/gardu # For the store and the encryption key.

  metering:
    <<: *gardu
    command: [gardu, metering]

volumes:
  postgres:
  data:
