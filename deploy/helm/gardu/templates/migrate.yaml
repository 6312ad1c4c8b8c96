# Helm touches nothing else until this has succeeded.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-migrate
  labels: {{- include "gardu.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "gardu.labels" . | nindent 8 }}
        app.kubernetes.io/component: migrate
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "gardu.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          command: [gardu, admin, migrate]
          resources: {{ toJson .Values.migrate.resources }}
          {{- include "gardu.container" . | nindent 10 }}
