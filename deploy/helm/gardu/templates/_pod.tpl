{{- define "gardu.labels" -}}
app.kubernetes.io/name: gardu
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* What every pod's spec has. It meets the `restricted` Pod Security Standard. */}}
{{- define "gardu.pod" -}}
automountServiceAccountToken: false
# A Service named gardu-api would otherwise add GARDU_* variables.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- range $key := list "imagePullSecrets" "serviceAccountName" "nodeSelector" "tolerations" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  - name: data
    {{- with .Values.store.existingClaim }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
{{- end }}

{{- define "gardu.container" -}}
image: {{ quote .Values.image }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: data, mountPath: /var/lib/gardu}
envFrom:
  - secretRef: {name: {{ quote .Values.existingSecret }}}
env:
  - {name: GARDU_METRICS_ADDRESS, value: "0.0.0.0:9470"}
  - {name: FORWARDED_ALLOW_IPS, value: {{ join "," .Values.trustedProxies | quote }}}
  {{- with .Values.store.bucket }}
  - {name: GARDU_STORE, value: {{ quote . }}}
  {{- end }}
  {{- if and .Values.ingress.host (not (hasKey .Values.settings "GARDU_PUBLIC_URL")) }}
  - {name: GARDU_PUBLIC_URL, value: {{ print "https://" .Values.ingress.host | quote }}}
  {{- end }}
  {{- with .Values.ingress.appDomain }}
  - {name: GARDU_APP_DOMAIN, value: {{ quote . }}}
  {{- end }}
  {{- range $name, $value := .Values.settings }}
  {{- /* Through JSON, or 5000000 would become 5e+06. */}}
  - {name: {{ quote $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
  {{- end }}
{{- end }}
