apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-console
  labels: {{- include "epsilo.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "epsilo.labels" . | nindent 4 }}
  ports: [{name: console, port: {{ include "epsilo.consolePort" . }}}]
{{- if eq .Values.role "coordinator" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "epsilo.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.coordinator.serviceAnnotations }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  selector: {{- include "epsilo.labels" . | nindent 4 }}
  ports:
    - name: link
      port: {{ regexFind ":[0-9]+$" .Values.coordinator.address | trimPrefix ":" | required "coordinator.address: Give HOST:PORT." }}
      targetPort: 8443
{{- end }}
