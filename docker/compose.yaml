# Streams a model into an object store as a TensorRT-LLM checkpoint, then verifies it there:
#   docker compose --file docker/compose.yaml run --rm verify
name: weightcast

# The store publishes no port. Choose other keys before you give it one.
x-keys: &keys
  AWS_ACCESS_KEY_ID: example-key
  AWS_SECRET_ACCESS_KEY: example-secret

x-weightcast: &weightcast
  build:
    context: ..
    dockerfile: docker/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://store:8333
    AWS_DEFAULT_REGION: us-east-1
    HF_TOKEN:

services:
  store:
    image: chrislusf/seaweedfs:4.18
    command: [server, -s3, -ip.bind=0.0.0.0, -master.telemetry=false, -volume.max=0]
    environment: *keys
    volumes: ["objects:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60

  bucket:
    <<: *weightcast
    entrypoint:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "exports" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="exports")
    depends_on:
      store: {condition: service_healthy}

  export:
    <<: *weightcast
    command: [export, trtllm, "${SOURCE:-HuggingFaceTB/SmolLM2-135M-Instruct}", "s3://exports/model", --tp, "${TP:-3}", --force]
    mem_limit: 512m
    depends_on:
      bucket: {condition: service_completed_successfully}

  verify:
    <<: *weightcast
    command: [verify, "s3://exports/model"]
    depends_on:
      export: {condition: service_completed_successfully}

volumes:
  objects:
