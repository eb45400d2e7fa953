{{- if and .Values.authorPolicy.enabled (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}
{{- $name := printf "%s.%s.authors.tailrace.dev" .Release.Name .Release.Namespace -}}
# The activity log trusts the annotation tailrace.dev/author, so only the user that it names may write it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [tailrace.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: ["*"]
  variables:
    - name: author
      expression: object.metadata.?annotations[?'tailrace.dev/author'].orValue('')
    - name: generation
      expression: object.metadata.?annotations[?'tailrace.dev/author-generation'].orValue('1')
    - name: signed
      expression: >-
        variables.author != '' && (oldObject == null
        || variables.author != oldObject.metadata.?annotations[?'tailrace.dev/author'].orValue('')
        || variables.generation != oldObject.metadata.?annotations[?'tailrace.dev/author-generation'].orValue('1'))
  validations:
    - expression: "!variables.signed || variables.author == request.userInfo.username"
      messageExpression: >-
        'the annotation tailrace.dev/author must be your own name, ' + request.userInfo.username + '. Or remove it'
    - expression: "!variables.signed || int(variables.generation) <= object.metadata.?generation.orValue(1)"
      message: the annotation tailrace.dev/author-generation may not name a later change. Remove it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
  {{- with .Values.watchNamespaces }}
  matchResources:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
  {{- end }}
{{- end }}
