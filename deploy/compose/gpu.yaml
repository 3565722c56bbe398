# Give this after registry.yaml.
services:
  registry:
    image: epsilo-registry:cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
