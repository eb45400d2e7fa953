# Adds the health checks to argocd-cm. List this folder under `components` where you install Argo CD.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: argocd-cm
    behavior: merge
    files:
      - resource.customizations.health.tailrace.dev_River=river.lua
      - resource.customizations.health.tailrace.dev_Target=target.lua
      - resource.customizations.health.tailrace.dev_RiverAction=riveraction.lua
      - resource.customizations.health.tailrace.dev_LogicRiver=logicriver.lua
