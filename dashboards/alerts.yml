# The agent confirms a finding before it exports it and holds it through dips, so these rules need no `for`.
# A warning keeps firing when its finding turns critical: let Alertmanager inhibit it, with
# `equal: [alertname, instance, cause, service, destination]`.
groups:
  - name: sockwatch-findings
    rules:
      - alert: SockwatchDescriptorLeak
        expr: sockwatch_finding{verdict="fd_leak"} >= 1
        labels: {severity: warning}
        annotations: &fd_leak
          summary: '{{ or $labels.service "Something" }} on {{ $labels.instance }} leaks descriptors ({{ $labels.cause }}){{ with $labels.destination }} with {{ . }}{{ end }}.'
          description: &look 'For the evidence and the remedy, run `sudo sockwatch diagnose` on the host.'
          runbook: &entry 'sockwatch explain {{ $labels.verdict }}/{{ $labels.cause }}'
      - alert: SockwatchDescriptorLeak
        expr: sockwatch_finding{verdict="fd_leak"} == 2
        labels: {severity: critical}
        annotations: *fd_leak

      - alert: SockwatchDescriptorLimit
        expr: sockwatch_finding{verdict="fd_limit"} >= 1
        labels: {severity: warning}
        annotations: &fd_limit
          summary: '{{ or $labels.service "Something" }} on {{ $labels.instance }} is near its descriptor limit, through {{ $labels.cause }}.'
          description: *look
          runbook: *entry
      - alert: SockwatchDescriptorLimit
        expr: sockwatch_finding{verdict="fd_limit"} == 2
        labels: {severity: critical}
        annotations: *fd_limit

      - alert: SockwatchPortExhaustion
        expr: sockwatch_finding{verdict="port_exhaustion"} >= 1
        labels: {severity: warning}
        annotations: &port_exhaustion
          summary: '{{ or $labels.service "Something" }} on {{ $labels.instance }} is using up the ports{{ with $labels.destination }} to {{ . }}{{ end }} ({{ $labels.cause }}).'
          description: *look
          runbook: *entry
      - alert: SockwatchPortExhaustion
        expr: sockwatch_finding{verdict="port_exhaustion"} == 2
        labels: {severity: critical}
        annotations: *port_exhaustion

      - alert: SockwatchUpstream
        expr: sockwatch_finding{verdict="upstream"} >= 1
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.service "Something" }} on {{ $labels.instance }} has trouble calling {{ $labels.destination }} ({{ $labels.cause }}).'
          description: *look
          runbook: *entry

      - alert: SockwatchOverload
        expr: sockwatch_finding{verdict="overload"} >= 1
        labels: {severity: warning}
        annotations: &overload
          summary: '{{ or $labels.service "Something" }} on {{ $labels.instance }} does not keep up with its connections at {{ $labels.destination }} ({{ $labels.cause }}).'
          description: *look
          runbook: *entry
      - alert: SockwatchOverload
        expr: sockwatch_finding{verdict="overload"} == 2
        labels: {severity: critical}
        annotations: *overload

      - alert: SockwatchHostLimit
        expr: sockwatch_finding{verdict="host_limit"} >= 1
        labels: {severity: warning}
        annotations: &host_limit
          summary: '{{ $labels.instance }} is near a limit that its processes share ({{ $labels.cause }}).'
          description: *look
          runbook: *entry
      - alert: SockwatchHostLimit
        expr: sockwatch_finding{verdict="host_limit"} == 2
        labels: {severity: critical}
        annotations: *host_limit

      - alert: SockwatchConnectsFailing
        expr: increase(sockwatch_port_exhaustion_failures_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: 'Connects from {{ $labels.instance }} to {{ $labels.address }} have failed for lack of a port.'
          description: *look
          runbook: sockwatch explain port_exhaustion

  # Without these, a blind agent would look like a healthy host.
  - name: sockwatch-agent
    rules:
      - alert: SockwatchAgentDown
        expr: up{job="sockwatch"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'The sockwatch agent on {{ $labels.instance }} does not answer, so nothing there is watched.'
          runbook: sockwatch explain agent/down

      - alert: SockwatchAgentAbsent
        expr: absent(up{job="sockwatch"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Prometheus has no target in the job sockwatch, so nothing is watched.'
          runbook: sockwatch explain agent/down

      - alert: SockwatchAgentStale
        expr: sockwatch_blind_spots{source="sampler"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'The sockwatch agent on {{ $labels.instance }} has stopped sampling.'
          runbook: sockwatch explain agent/stale

      - alert: SockwatchAgentBlind
        expr: sockwatch_blind_spots{source=~"processes|selector|descriptors|sockets"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The sockwatch agent on {{ $labels.instance }} has a blind spot ({{ $labels.source }}) that could hide a leak.'
          runbook: sockwatch explain agent/blind

      - alert: SockwatchAgentCannotSave
        expr: sockwatch_blind_spots{source="storage"} == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: 'The sockwatch agent on {{ $labels.instance }} cannot save its history.'
          runbook: sockwatch explain agent/storage
