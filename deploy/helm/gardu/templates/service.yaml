# It has no port for the metrics, so no Ingress can lead to them.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "gardu.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "gardu.labels" . | nindent 4 }}
    app.kubernetes.io/component: api
  ports:
    - {name: http, port: 8470, targetPort: http}
