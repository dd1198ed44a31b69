# An overlay for compose.scale.yaml: a replica on each of two NVIDIA GPUs. Copy the second service for each further one.
services:
  qlstm:
    environment:
      QLSTM_DEVICE: gpu
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu, compute, utility] }

  qlstm-gpu1:
    extends: { file: compose.yaml, service: qlstm }
    image: qlstm-gpu1
    environment:
      QLSTM_DEVICE: gpu
      QLSTM_STATE: redis://valkey
      QLSTM_DRAIN_DELAY: "5"
    ports: !reset []
    networks:
      # HAProxy and Prometheus find the replicas under this name.
      default: { aliases: [qlstm] }
      store:
    depends_on:
      valkey: { condition: service_healthy }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["1"], capabilities: [gpu, compute, utility] }
