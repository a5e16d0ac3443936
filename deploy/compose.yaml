# Needs RAY_AUTH_TOKEN, QFLEET_REDIS_PASSWORD and GRAFANA_PASSWORD in the environment.
# Each Ray container sees all the host's cores, so only one offers them. WORKER_CPUS limits it.
# With a GPU: docker compose --profile gpu up
name: qfleet

x-ray: &ray
  image: qfleet
  pull_policy: never
  shm_size: 4gb
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}
    QFLEET_REDIS_PASSWORD: ${QFLEET_REDIS_PASSWORD:?}

services:
  ray-head:
    <<: *ray
    # Only this service builds the image: two builds of one tag can collide.
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: >-
      ray start --head --block --dashboard-host=0.0.0.0 --num-cpus=0 --num-gpus=0
      --object-store-memory=2000000000
    ports: ["127.0.0.1:8265:8265"]
    volumes: ["runs:/runs"]
  ray-worker:
    <<: *ray
    command: >-
      ray start --block --address=ray-head:6379 ${WORKER_CPUS:+--num-cpus=$WORKER_CPUS}
      --object-store-memory=2000000000
    depends_on: [ray-head]
    restart: on-failure
  ray-gpu-worker:
    <<: *ray
    profiles: [gpu]
    command: >-
      ray start --block --address=ray-head:6379 --num-cpus=0 --object-store-memory=2000000000
    depends_on: [ray-head]
    restart: on-failure
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  redis:
    image: redis:7
    # Not 6379, which is Ray's. The password goes in by standard input, not the command line.
    command: [sh, -c, 'echo "requirepass $$PASSWORD" | redis-server --port 6380 --save "" -']
    user: redis
    environment:
      PASSWORD: ${QFLEET_REDIS_PASSWORD:?}
    ports: ["127.0.0.1:6380:6380"]
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/qfleet.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/qfleet.yml:ro
      - ./grafana/qfleet.json:/etc/grafana/dashboards/qfleet.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  runs:
