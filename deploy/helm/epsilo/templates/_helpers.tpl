{{- define "epsilo.labels" -}}
app.kubernetes.io/name: epsilo
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "epsilo.consolePort" -}}
{{ get (dict "coordinator" 8480 "registry" 8481) .Values.role | required "role: Give registry or coordinator." }}
{{- end }}

{{- define "epsilo.container" -}}
image: {{ required "image: Give the image that you pushed." .Values.image | quote }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
resources: {{ toJson .Values.resources }}
volumeMounts:
  - {name: state, mountPath: /state}
  - {name: tmp, mountPath: /tmp}
  {{- if .Values.backupClaim }}
  - {name: backup, mountPath: /backup}
  {{- end }}
  {{- if eq .Values.role "registry" }}
  - {name: invitation, mountPath: /invitation, readOnly: true}
  {{- if .Values.registry.recordsClaim }}
  - {name: records, mountPath: /data, readOnly: true}
  {{- end }}
  {{- end }}
{{- end }}
