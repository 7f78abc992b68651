# The server generates watermarked text, the attacker removes the watermark, and the detector tests the output.
# Results are written to docker/out, and those of earlier runs move to docker/out/previous.
name: smoothmark

x-service: &service
  build: {context: .}
  # Otherwise `up` reuses an image that was built from older source, or with the other TORCH_VARIANT.
  pull_policy: build
  user: ${SMOOTHMARK_USER:-1000:1000}
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

services:
  server:
    <<: *service
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      SMOOTHMARK_MODEL: &model ${SMOOTHMARK_MODEL:-openai-community/gpt2-medium}
      SMOOTHMARK_WATERMARK: &watermark ${SMOOTHMARK_WATERMARK:-unigram}
      SMOOTHMARK_KEY_FILE: /secret/key.json
      # Only this project's containers and the host's loopback can reach the port.
      SMOOTHMARK_API_KEY: &api-key ${SMOOTHMARK_API_KEY:-local-only}
      HF_TOKEN: &hub-token ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: [models:/models, secret:/secret]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/health').raise_for_status()"]
      interval: 5s
      start_period: 30m

  # docker compose --profile guard up guard
  guard:
    <<: *service
    profiles: [guard]
    command: [guard, --upstream, "http://server:8000", --host, 0.0.0.0, --port, "8001", --policy, /guard.toml]
    environment:
      # The bearer token for /metrics. Without it, /metrics is closed, because the guard listens beyond loopback.
      SMOOTHMARK_GUARD_METRICS_KEY: ${SMOOTHMARK_GUARD_METRICS_KEY:-}
    ports: ["127.0.0.1:8001:8001"]
    volumes: [./docker/guard.toml:/guard.toml:ro]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8001/health').raise_for_status()"]
      interval: 5s
    depends_on:
      server: {condition: service_healthy}

  # The attacker has no watermark key and no hub token. Its separate model cache keeps the target's weights from it.
  attacker:
    <<: *service
    entrypoint: [run-service, attacker, /out]
    command:
      - generate
      - --url=http://server:8000/v1
      - --reference=${SMOOTHMARK_REFERENCE:-distilbert/distilgpt2}
      - --prompts=/prompts.txt
      - --max-tokens=${SMOOTHMARK_MAX_TOKENS:-200}
      - --out=/out
    environment:
      OPENAI_API_KEY: *api-key
    volumes: [attacker-models:/models, ./docker/prompts.txt:/prompts.txt:ro, ./docker/out:/out]
    depends_on:
      server: {condition: service_healthy}

  detector:
    <<: *service
    entrypoint: [run-service, detector, /out]
    command: [detect, /out/texts.jsonl, --json]
    environment:
      SMOOTHMARK_MODEL: *model
      SMOOTHMARK_WATERMARK: *watermark
      SMOOTHMARK_KEY_FILE: /secret/key.json
      HF_TOKEN: *hub-token
    volumes: [models:/models, secret:/secret:ro, ./docker/out:/out]
    depends_on:
      attacker: {condition: service_completed_successfully}

volumes:
  models:
  attacker-models:
  secret:
