# Temporal with its Web UI, PostgreSQL as the store, two workers and Jaeger, on one machine.
#
#   ANTHROPIC_API_KEY=... docker compose up --build --detach
#   docker compose exec worker outlast start coder "Write a prime sieve" --id first
#   docker compose exec worker outlast wait first
#   docker compose exec temporal temporal workflow execute --address temporal:7233 --task-queue orders \
#     --type PlaceOrder --input '{"id": "o-1", "item": "A kettle", "cents": 3900}'
#
# Temporal's UI is at http://localhost:8233, and traces are at http://localhost:16686. Neither asks who you are, so
# every port is published on loopback only.
name: outlast

x-temporal-image: &temporal-image temporalio/temporal:1.7.0

services:
  temporal:
    image: *temporal-image
    command:
      - server
      - start-dev
      - --ip=0.0.0.0
      - --db-filename=/home/temporal/temporal.db
      - --sqlite-pragma=journal_mode=WAL
      - --sqlite-pragma=synchronous=FULL
      - --dynamic-config-value=system.enableActivityEagerExecution=true
      - --dynamic-config-value=history.transferProcessorMaxPollRPS=10000
      - --dynamic-config-value=matching.longPollExpirationInterval="8s"
      - --dynamic-config-value=history.transferProcessorEnsureCloseBeforeDelete=false
      - --dynamic-config-value=matching.enableFairness=true
      - --dynamic-config-value=frontend.enableServerVersionCheck=false
      - --search-attribute=OutlastAgent=Keyword
      - --search-attribute=OutlastState=Keyword
      - --search-attribute=OutlastStage=Keyword
    ports:
      - 127.0.0.1:7233:7233
      - 127.0.0.1:8233:8233
    volumes:
      - temporal:/home/temporal
    healthcheck:
      test: [CMD, temporal, operator, cluster, health, --address=127.0.0.1:7233]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

  # Left alone, the server deletes a closed workflow after a day.
  retention:
    image: *temporal-image
    command: [operator, namespace, update, --address=temporal:7233, --namespace=default, --retention=87600h]
    depends_on:
      temporal:
        condition: service_healthy
    restart: on-failure:5

  postgres:
    image: postgres:17.6-alpine
    environment:
      POSTGRES_USER: outlast
      POSTGRES_DB: outlast
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:-outlast}
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck: # Over TCP, since the server that sets up a new database listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=outlast]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

  # It keeps traces in memory.
  jaeger:
    image: jaegertracing/jaeger:2.11.0
    ports:
      - 127.0.0.1:16686:16686
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:16686/"]
      interval: 5s
      timeout: 5s
      retries: 12
    mem_limit: 1g
    restart: unless-stopped

  # Its health check is in the Dockerfile.
  worker:
    build: .
    command: python worker.py ${AGENT:-}
    deploy:
      replicas: 2
    init: true # Reaps what tools leave behind.
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      OUTLAST_STORE: postgresql://outlast@postgres:5432/outlast
      PGPASSWORD: *password
      OUTLAST_WORKER_SLOTS: "500"
      OUTLAST_WORKER_CACHE_MB: "128"
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces
      # Passed on from your shell or .env, where they are set.
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
    ports:
      - 127.0.0.1::9464 # `docker compose port worker 9464` says which port it got.
    volumes:
      - home:/var/lib/outlast # Shared, so that a worker can prove another dead without waiting for a timeout.
      - workspace:/workspace
    depends_on:
      retention:
        condition: service_completed_successfully
      postgres:
        condition: service_healthy
      jaeger:
        condition: service_started
    mem_limit: 2g
    stop_grace_period: 1m
    restart: unless-stopped

volumes:
  temporal:
  postgres:
  home:
  workspace:
