{{- $name := include "tailrace.name" . }}
{{- $cluster := include "tailrace.clusterName" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tailrace.metadata" . | nindent 2 }}
---
# The operator has no access to Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $cluster }}:operator
rules:
  - {apiGroups: [tailrace.dev], resources: [rivers], verbs: [get, list, watch, patch]}
  - {apiGroups: [tailrace.dev], resources: [targets, riveractions, logicrivers], verbs: [list, watch]}
  # The operator needs this only to grant it to the run of a LogicRiver that has River steps.
  - {apiGroups: [tailrace.dev], resources: [riveractions], verbs: [get, create]}
  - apiGroups: [tailrace.dev]
    resources: [rivers/status, targets/status, riveractions/status, logicrivers/status]
    verbs: [patch]
  - {apiGroups: [tailrace.dev], resources: [rivers/finalizers, targets/finalizers, logicrivers/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [list, watch, create, patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch, create, delete]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [list, watch, create, patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
{{- range .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if . }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ $cluster }}:operator
  {{- with . }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $cluster }}:operator"}
{{ include "tailrace.subjects" $ }}
{{- end }}
---
# The operator needs this for leader election, and to read its own pod's image.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tailrace.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [tailrace-operator], verbs: [get, update]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tailrace.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
{{ include "tailrace.subjects" . }}
{{- if .Values.rbac.aggregate }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $cluster }}:view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [tailrace.dev], resources: [rivers, targets, riveractions, logicrivers], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $cluster }}:edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [tailrace.dev]
    resources: [rivers, targets, riveractions, logicrivers]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
