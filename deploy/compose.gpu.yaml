# An overlay for compose.yaml: one NVIDIA GPU. Needs the NVIDIA Container Toolkit.
services:
  qlstm:
    environment:
      # Fails rather than fall back to the CPU.
      QLSTM_DEVICE: gpu
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${QLSTM_GPU:-0}"], capabilities: [gpu, compute, utility] }
