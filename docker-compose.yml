# A Temporal server, its Web UI (http://localhost:8233) and one worker, on one machine.
#
#   docker compose up --build --detach
#   docker compose exec worker outlast ps
#
# Run commands in the worker's container: they need its store.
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
      - --dynamic-config-value=frontend.enableServerVersionCheck=false
      - --search-attribute=OutlastAgent=Keyword
      - --search-attribute=OutlastState=Keyword
      - --search-attribute=OutlastStage=Keyword
    ports: # This server has no authentication, so it is published on loopback only.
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

  worker:
    build: .
    init: true # Reaps what tools leave behind.
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      OUTLAST_HOME: /var/lib/outlast
      # Passed on from your shell or .env, where they are set.
      ANTHROPIC_API_KEY:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
    volumes:
      - home:/var/lib/outlast
      - workspace:/workspace
    depends_on:
      retention:
        condition: service_completed_successfully
    stop_grace_period: 1m
    restart: unless-stopped

volumes:
  temporal:
  home:
  workspace:
