# Workers and Jobs use the operator's image, pull policy and pull secrets.
image:
  repository: tailrace
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# As [{name: ...}]. Each namespace with a River needs a Secret of that name too.
imagePullSecrets: []

# One replica leads, and any other stands by.
replicas: 2
# Empty watches all namespaces. Otherwise the operator gets rights in these alone.
watchNamespaces: []
# text or json, for the operator and its pods.
logFormat: text

resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 256Mi}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

worker:
  # For a River that sets no spec.worker.resources, and for the Jobs that check Targets.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  # How many workers an upgrade restarts at a time.
  rolling: 3

# The File Zone of Rivers whose Target has none. A River keeps the zone that it began with.
managedZone:
  size: 10Gi
  storageClassName: ""
  # A bucket for all Rivers in place of volume claims, with the fields of a Target's fileZone. For example:
  #   {url: s3://lake/tailrace, ambientCredentials: true}
  # credentialsFrom names a Secret that each River's namespace must have.
  bucket: {}

crds:
  # Installs and upgrades the CRDs, unless something else installed them. Uninstalling leaves them.
  install: true

rbac:
  # Adds Tailrace's kinds to the built-in view, edit and admin roles.
  aggregate: true

authorPolicy:
  # Refuses a tailrace.dev/author annotation that names another user. It needs Kubernetes 1.30.
  enabled: true

monitoring:
  # For the objects below, so that Prometheus selects them.
  labels: {}
  # A ServiceMonitor for the operator, and a PodMonitor for the workers.
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  alerts:
    lagSeconds: 900
    retainedWalBytes: 21474836480

networkPolicy:
  # Lets the operator reach only the API server's ports, and be reached only for its metrics.
  enabled: false
  apiServerPorts: [443, 6443]
  # Who may read the metrics, as NetworkPolicy peers. Empty is anyone.
  metricsFrom: []
