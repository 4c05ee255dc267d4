# Gives the trainer every GPU, one rank each:
#   docker compose -f compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  trainer:
    build:
      args: {TORCH_INDEX: "https://pypi.org/simple"}
    entrypoint: [torchrun, --standalone, --nproc-per-node, gpu, -m, tokenreel]
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
