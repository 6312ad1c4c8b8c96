{{- with .Values.ingress }}
{{- if .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name }}
  labels: {{- include "gardu.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
    {{- $hosts := list .host }}
    {{- if .appDomain }}
    {{- $hosts = append $hosts (print "*." .appDomain) }}
    - {hosts: [{{ quote (last $hosts) }}], secretName: {{ quote .appTlsSecret }}}
    {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name }}-api, port: {name: http}}
    {{- end }}
{{- end }}
{{- end }}
