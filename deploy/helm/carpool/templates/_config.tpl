{{/* The --config file. */}}
{{- define "carpool.config" -}}
{{- $config := .Values.config | default dict | deepCopy -}}
{{- range list "host" "port" "http_port" -}}
  {{- if hasKey $config . -}}
    {{- fail (printf "config.%s: the chart sets this; remove it" .) -}}
  {{- end -}}
{{- end -}}
{{- $tls := dict -}}
{{- if .Values.tls.secretName -}}
  {{- $tls = dict "cert" "/run/carpool/tls/tls.crt" "key" "/run/carpool/tls/tls.key" -}}
{{- end -}}
{{- if .Values.tls.clientCaSecretName -}}
  {{- $_ := required "tls.clientCaSecretName needs tls.secretName" .Values.tls.secretName -}}
  {{- $_ = set $tls "client_ca" "/run/carpool/client-ca/ca.crt" -}}
{{- end -}}
{{- $auth := dict -}}
{{- if .Values.auth.tokensSecretName -}}
  {{- $_ := set $auth "tokens_file" "/run/carpool/tokens/tokens" -}}
{{- end -}}
{{- if .Values.auth.managementTokensSecretName -}}
  {{- $_ := set $auth "management_tokens_file" "/run/carpool/management-tokens/tokens" -}}
{{- end -}}
{{- range $table, $files := dict "tls" $tls "auth" $auth -}}
  {{- if $files -}}
    {{- $_ := mergeOverwrite $config (dict $table $files) -}}
  {{- end -}}
{{- end -}}
{{- range $key, $value := $config -}}
  {{- if not (kindIs "invalid" $value) -}}
    {{- printf "%s = %s\n" (toJson $key) (include "carpool.toml" $value) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/*
One TOML value. Helm reads every number as a float, and its toToml would write 64 as 64.0, which is
no count. JSON writes 64, and its strings and booleans are TOML's too.
*/}}
{{- define "carpool.toml" -}}
{{- $items := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- if not (kindIs "invalid" $value) -}}
      {{- $items = append $items (printf "%s = %s" (toJson $key) (include "carpool.toml" $value)) -}}
    {{- end -}}
  {{- end -}}
  {{- printf "{%s}" (join ", " $items) -}}
{{- else if kindIs "slice" . -}}
  {{- range . -}}
    {{- $items = append $items (include "carpool.toml" .) -}}
  {{- end -}}
  {{- printf "[%s]" (join ", " $items) -}}
{{- else -}}
  {{- toJson . -}}
{{- end -}}
{{- end -}}
