role: registry  # or coordinator
image: ""  # where you pushed the image for that role
imagePullSecrets: []
storage:  # the home. It outlives the release.
  size: 20Gi
  className: ""
backupClaim: ""  # an existing claim on other storage, mounted at /backup for backups and the witness
resources:  # with the CUDA image, add limits: {nvidia.com/gpu: 1}
  requests: {cpu: "1", memory: 4Gi}
nodeSelector: {}
tolerations: []
console:
  exposed: false  # whether the cluster may reach it, for Prometheus or an HTTPS proxy
  url: ""  # that proxy's https:// address
paused: false  # keeps the pod and its volumes with no service running, for a restore

registry:
  invitationSecret: ""  # a secret with the key "invitation". Delete it once the registry has joined.
  maxEpsilon: ""
  delta: ""
  recordsClaim: ""  # an existing claim, mounted read-only at /data
  proxy: ""

coordinator:
  address: ""  # HOST:PORT at which registries reach the service
  serviceType: LoadBalancer  # it must pass TCP through, without ending TLS
  serviceAnnotations: {}
