# An overlay for compose.yaml: replicas behind HAProxy, with their sessions in Valkey.
services:
  qlstm:
    environment:
      QLSTM_STATE: redis://valkey
      # Time for HAProxy to see that a replica is no longer ready.
      QLSTM_DRAIN_DELAY: "5"
    ports: !reset []
    networks: [default, store]
    depends_on:
      valkey: { condition: service_healthy }
    deploy:
      replicas: 2

  haproxy:
    image: docker.io/library/haproxy:3.0-alpine
    environment:
      QLSTM_BIND: ":8000"
      QLSTM_REPLICAS: qlstm:8000
    ports:
      - 127.0.0.1:${QLSTM_PORT:-8000}:8000
    volumes:
      - ./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on: [qlstm]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 360s

  valkey:
    image: docker.io/valkey/valkey:9-alpine
    command: [valkey-server, --appendonly, "yes", --appendfsync, always, --save, "", --maxmemory-policy, noeviction]
    networks: [store]
    volumes:
      - valkey:/data
    healthcheck:
      test: valkey-cli ping | grep -q PONG
      interval: 2s
      start_period: 5m
    restart: unless-stopped
    stop_grace_period: 60s

networks:
  # Valkey has no password, so only the replicas may reach it.
  store:
    internal: true

volumes:
  valkey:
