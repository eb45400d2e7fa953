# The chart with its default values: kubectl apply --server-side -k config/default
# In an overlay, `images` sets the image of the operator, and so of the workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../charts/tailrace/definitions
  - namespace.yaml
  - operator.yaml
