# Required: your build of deploy/Dockerfile, with a tag or digest that changes with each version.
image: ""
imagePullSecrets: []

# Required: a Secret with GARDU_DATABASE_URL, GARDU_REDIS_URL and GARDU_ENCRYPTION_KEY.
# Its other keys become variables too.
existingSecret: ""

# Required: one of these, since every pod must see the same files.
store:
  # s3://bucket/prefix?endpoint=URL&region=NAME
  # Its key goes in the Secret, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  bucket: ""
  # A ReadWriteMany claim that user or group 10001 may write to.
  existingClaim: ""

# Other variables that are not secret, such as GARDU_TIME_ZONE.
settings: {}

# The proxies whose X-Forwarded-* headers count. Narrow it to the ingress controller's addresses.
trustedProxies: [10.0.0.0/8, 100.64.0.0/10, 172.16.0.0/12, 192.168.0.0/16, "fc00::/7"]

api:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 512Mi}
worker:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 512Mi}
metering:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
migrate:
  resources:
    requests: {cpu: 100m, memory: 256Mi}

ingress:
  # With a host there is an Ingress, and GARDU_PUBLIC_URL is set.
  host: ""
  # Required with a host: the Secret that holds its certificate.
  tlsSecret: ""
  # Services and notebooks open on host names below this domain. It sets GARDU_APP_DOMAIN.
  appDomain: ""
  # Required with it: the Secret that holds the certificate of *.appDomain.
  appTlsSecret: ""
  className: ""
  # No buffer, no limit on size, and an hour of silence. Other controllers have their own.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"

# Who may read the metrics on port 9470, as a NetworkPolicy's `from`. By default, nobody.
metricsFrom: []

# An account of your own, such as one with a role for the bucket.
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
