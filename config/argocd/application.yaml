apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: tailrace
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://example.com/tailrace.git # your copy of this repository
    targetRevision: main
    path: charts/tailrace
    helm:
      valuesObject:
        image: {repository: example.com/tailrace} # where you pushed the image
  destination: {name: in-cluster, namespace: tailrace}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
