# A builder, two data servers and a trainer. docs/deploying.md lists the variables.
name: tokenreel

x-common: &common
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-after-servers: &after-servers
  data-0: {condition: service_healthy}
  data-1: {condition: service_healthy}

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 20s

x-server: &server
  <<: *common
  build: {context: ., dockerfile: deploy/Dockerfile, target: server}
  restart: unless-stopped
  # Inside its container a server must listen on every address. With no token, that is allowed only
  # while its port is published on loopback, which leaves it open to this host and this stack.
  entrypoint:
    - sh
    - -c
    - |
      case "$$TOKENREEL_BIND" in 127.*) private=--insecure ;; esac
      exec tokenreel serve /data --listen 0.0.0.0:50051 --http 0.0.0.0:9090 --verify sha256 $$private
  environment:
    TOKENREEL_BIND: ${TOKENREEL_BIND:-127.0.0.1}
    TOKENREEL_LOCAL_PAGE: "1"
    TOKENREEL_TOKEN: ${TOKENREEL_TOKEN:-}
  volumes: ["data:/data:ro", "cache:/home/tokenreel/.cache"]
  healthcheck:
    <<: *health
    test: [CMD, python, /opt/tokenreel/deploy/healthcheck.py, "50051"]

x-building: &building
  <<: *common
  build: {context: ., dockerfile: deploy/Dockerfile, target: builder}
  restart: unless-stopped
  volumes:
    - data:/data
    - ${TOKENREEL_CORPUS:-demo-corpus}:/inputs/corpus:ro
    - ${TOKENREEL_RECIPE:-./deploy/recipe${TOKENREEL_CORPUS:+-corpus}.yaml}:/inputs/recipe.yaml:ro

services:
  builder:
    <<: *building
    command: >-
      builder /data --listen 0.0.0.0:50052 --http 0.0.0.0:9090 --insecure
      --allow /inputs --allow hf:// --recipe /inputs/recipe.yaml --out ${TOKENREEL_DATASET:-demo}
      ${TOKENREEL_SCHEDULER:+--scheduler $TOKENREEL_SCHEDULER}
    environment:
      TOKENREEL_TOKEN: ${TOKENREEL_TOKEN:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:${TOKENREEL_BUILDER_PORT:-50052}:50052"]
    healthcheck:
      <<: *health
      test: [CMD, python, /opt/tokenreel/deploy/healthcheck.py, "50052"]
    depends_on: *after-servers  # so that it starts together with the trainer

  data-0:
    <<: *server
    ports:
      - ${TOKENREEL_BIND:-127.0.0.1}:${TOKENREEL_PORT_0:-50051}:50051
      - 127.0.0.1:${TOKENREEL_PAGE_PORT:-9090}:9090

  data-1:
    <<: *server
    ports: ["${TOKENREEL_BIND:-127.0.0.1}:${TOKENREEL_PORT_1:-50053}:50051"]

  trainer:
    <<: *common
    build: {context: ., dockerfile: deploy/Dockerfile, target: trainer}
    command: >-
      train ${TOKENREEL_DATASET:-demo} --server data-0:50051,data-1:50051 --follow
      --out /runs/${TOKENREEL_DATASET:-demo}
      ${TOKENREEL_TRAIN_FLAGS:---max-steps 500 --checkpoint-every 25 --block-rows 1024}
    environment:
      TOKENREEL_TOKEN: ${TOKENREEL_TOKEN:-}
    volumes: ["runs:/runs"]
    depends_on: *after-servers

  # Dask runs whatever it is sent, so none of its ports is published.
  scheduler:
    <<: *building
    profiles: [dask]
    entrypoint: dask scheduler --host scheduler --no-dashboard --dashboard-address 127.0.0.1:0

  worker:
    <<: *building
    profiles: [dask]
    entrypoint: >-
      dask worker tcp://scheduler:8786 --nthreads 1 --no-dashboard --dashboard-address 127.0.0.1:0
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    deploy: {replicas: 2}

volumes:
  data:
  runs:
  cache:
  demo-corpus:
