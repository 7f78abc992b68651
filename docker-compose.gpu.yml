# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
x-cuda-image: &cuda-image
  build:
    args: {TORCH_VARIANT: cuda}

services:
  server: &gpu
    <<: *cuda-image
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
  attacker: *gpu
  # These use no GPU. The same build arguments let all services share one set of layers.
  detector: *cuda-image
  guard: *cuda-image
