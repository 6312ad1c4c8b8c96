# Customers' jobs may run in the same cluster, and must not read the metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "gardu.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "gardu.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8470}]
    {{- with .Values.metricsFrom }}
    - ports: [{port: 9470}]
      from: {{ toJson . }}
    {{- end }}
