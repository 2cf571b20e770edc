# In this folder: docker compose up --scale trainer=4
x-peer: &peer
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      TORCH: ${TORCH:-cpu}
  init: true
  restart: on-failure:5
  shm_size: 1gb
  stop_grace_period: 2m  # for the backup
  environment:
    OMP_NUM_THREADS: ${THREADS:-1}

services:
  aux:
    <<: *peer
    command:
      - potluck
      - aux
      - tiny-lm
      - --total_steps=${TOTAL_STEPS:-5000}
      - --output_dir=/srv/state
      - --join_file=/srv/join/join.yaml
      - --host_maddrs=/ip4/0.0.0.0/tcp/31337
      - --announce_maddrs=/dns4/aux/tcp/31337
      - --dashboard_host=0.0.0.0
      - --dashboard_port=8787
    ports:
      - 127.0.0.1:8787:8787
    volumes:
      - aux:/srv/state
      - join:/srv/join
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8787/health')"]
      interval: 5s
      timeout: 10s
      start_period: 2m

  trainer:
    <<: *peer
    command: [in-free-folder, /srv/state, potluck, peer, /srv/join/join.yaml]
    depends_on:
      aux:
        condition: service_healthy
    volumes:
      - trainers:/srv/state
      - join:/srv/join:ro
    healthcheck:  # a step in the last ten minutes
      test: [CMD-SHELL, "find ~/state/journal/ -name '*.step' -mmin -10 | grep -q ."]
      interval: 30s
      start_period: 5m

volumes:
  aux:
  join:
  trainers:
