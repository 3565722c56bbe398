{{- $port := include "epsilo.consolePort" . }}
{{- $registry := eq .Values.role "registry" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "epsilo.labels" . | nindent 4 }}
spec:
  replicas: 1  # a second would have a second ledger
  podManagementPolicy: Parallel  # so that an upgrade need not wait for a failing pod
  serviceName: {{ .Release.Name }}-console
  selector:
    matchLabels: {{- include "epsilo.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "epsilo.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # or each start opens the keys to the group
        seccompProfile: {type: RuntimeDefault}
      {{- if not (or $registry .Values.paused) }}
      initContainers:
        - name: init
          {{- include "epsilo.container" . | nindent 10 }}
          command: [sh, -c, 'test -e "$EPSILO_HOME/identity.key" || epsilo coordinator init --address "$0"']
          args: [{{ required "coordinator.address: Give HOST:PORT." .Values.coordinator.address | quote }}]
      {{- end }}
      containers:
        - name: {{ .Values.role }}
          {{- include "epsilo.container" . | nindent 10 }}
          {{- if .Values.paused }}
          command: [sleep, infinity]
          {{- else }}
          args: {{ ternary "[registry, run]" "[coordinator, serve, --listen, '[::]:8443']" $registry }}
          readinessProbe: {exec: {command: [epsilo-health]}, timeoutSeconds: 10}
          {{- end }}
          env:
            - name: EPSILO_CONSOLE
              value: {{ ternary "0.0.0.0" "127.0.0.1" .Values.console.exposed }}:{{ $port }}
            - {name: EPSILO_CONSOLE_URL, value: {{ quote .Values.console.url }}}
            {{- if $registry }}
            - {name: EPSILO_WITNESSES, value: {{ empty .Values.backupClaim | ternary "/state/witnesses" "/backup" }}}
            {{- with .Values.registry }}
            - {name: EPSILO_INVITATION, value: /invitation/invitation}
            - {name: EPSILO_MAX_EPSILON, value: {{ required "registry.maxEpsilon: Give the limit." .maxEpsilon | quote }}}
            - {name: EPSILO_DELTA, value: {{ quote .delta }}}
            - {name: EPSILO_PROXY, value: {{ quote .proxy }}}
            {{- end }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory}}
        {{- with .Values.backupClaim }}
        - {name: backup, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- if $registry }}
        - name: invitation
          secret:
            secretName: {{ required "registry.invitationSecret: Name a secret." .Values.registry.invitationSecret | quote }}
            optional: true
        {{- with .Values.registry.recordsClaim }}
        - {name: records, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
        {{- end }}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.storage.size }}}}
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
