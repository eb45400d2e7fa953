# The chart's copy of the CRDs, which config/default uses too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rivers.yaml, targets.yaml, riveractions.yaml, logicrivers.yaml]
