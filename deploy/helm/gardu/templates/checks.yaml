{{- /* Makes nothing. It refuses values that would fail later, or lose data. */ -}}
{{- $store := .Values.store }}
{{- $keys := list "GARDU_DATABASE_URL" "GARDU_REDIS_URL" "GARDU_ENCRYPTION_KEY" }}
{{- if not .Values.image }}
  {{- fail "image is required: build deploy/Dockerfile and push it to your registry" }}
{{- end }}
{{- if not .Values.existingSecret }}
  {{- fail (print "existingSecret is required: name a Secret with " (join ", " $keys)) }}
{{- end }}
{{- if eq (empty $store.bucket) (empty $store.existingClaim) }}
  {{- fail "set one of store.bucket and store.existingClaim: every pod must see the same files" }}
{{- end }}
{{- if and $store.bucket (not (regexMatch "^s3://[^@]+$" $store.bucket)) }}
  {{- fail "store.bucket must be s3://bucket/prefix, with no key: put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the Secret" }}
{{- end }}
{{- if and .Values.ingress.host (not .Values.ingress.tlsSecret) }}
  {{- fail "ingress.tlsSecret is required with ingress.host: API keys must not travel in the clear" }}
{{- end }}
{{- if and .Values.ingress.appDomain (not (and .Values.ingress.host .Values.ingress.appTlsSecret)) }}
  {{- fail "ingress.host and ingress.appTlsSecret are required with ingress.appDomain" }}
{{- end }}
{{- if and .Values.ingress.appDomain (hasKey .Values.settings "GARDU_APP_DOMAIN") }}
  {{- fail "settings.GARDU_APP_DOMAIN is set by ingress.appDomain" }}
{{- end }}
{{- range $name, $_ := .Values.settings }}
  {{- if has $name $keys }}
    {{- fail (printf "settings.%s belongs in the Secret" $name) }}
  {{- else if has $name (list "GARDU_STORE" "GARDU_DATA_DIR" "GARDU_METRICS_ADDRESS" "FORWARDED_ALLOW_IPS") }}
    {{- fail (printf "settings.%s is set by the chart; see values.yaml" $name) }}
  {{- end }}
{{- end }}

{{- /* Every namespace has this, so it is missing only with no cluster, as in `helm template`. */}}
{{- if lookup "v1" "ConfigMap" .Release.Namespace "kube-root-ca.crt" }}
  {{- $secret := lookup "v1" "Secret" .Release.Namespace .Values.existingSecret }}
  {{- range $keys }}
    {{- if not (dig "data" . "" $secret) }}
      {{- fail (printf "the namespace %s has no Secret %s with %s" $.Release.Namespace $.Values.existingSecret .) }}
    {{- end }}
  {{- end }}
  {{- with $store.existingClaim }}
    {{- $claim := lookup "v1" "PersistentVolumeClaim" $.Release.Namespace . }}
    {{- if not (has "ReadWriteMany" (dig "spec" "accessModes" list $claim)) }}
      {{- fail (printf "the namespace %s has no ReadWriteMany claim %s" $.Release.Namespace .) }}
    {{- end }}
  {{- end }}
{{- end }}
