{{- range $name := list "api" "worker" "metering" }}
{{- $own := get $.Values $name }}
{{- $labels := include "gardu.labels" $ | fromYaml | merge (dict "app.kubernetes.io/component" $name) | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{ $labels }}
spec:
  replicas: {{ $own.replicas }}
  selector: {matchLabels: {{ $labels }}}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "gardu.pod" $ | nindent 6 }}
      terminationGracePeriodSeconds: 60 # Answers in flight get 25 s.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ $labels }}}
      containers:
        - name: {{ $name }}
          resources: {{ toJson $own.resources }}
          {{- include "gardu.container" $ | nindent 10 }}
          startupProbe:
            httpGet: {port: metrics, path: /healthz}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 10
            failureThreshold: 6
          ports:
            - {name: metrics, containerPort: 9470}
          {{- if eq $name "api" }}
            - {name: http, containerPort: 8470}
          command: [gardu, api, --host, 0.0.0.0]
          readinessProbe:
            httpGet: {port: http, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 10
          lifecycle:
            # Until every proxy has stopped sending to it.
            preStop: {sleep: {seconds: 5}}
          {{- else }}
          command: [gardu, {{ $name }}]
          {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{ $labels }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {{ $labels }}}
{{- end }}
