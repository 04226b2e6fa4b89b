# The member that run-member starts: loopback only, and light enough to run several on a laptop.
hazelcast:
  cluster-name: dev
  network:
    port:
      port: ${member.port}
      auto-increment: false
    interfaces:
      enabled: true
      interfaces: [127.0.0.1]
    join:
      auto-detection:
        enabled: false
      multicast:
        enabled: false
      tcp-ip:
        enabled: true
        connection-timeout-seconds: 1
        member-list: ["${member.addresses}"]
  jet:
    enabled: false
  metrics:
    enabled: false
  properties:
    hazelcast.phone.home.enabled: false
    hazelcast.socket.bind.any: false

    # Join at once, and merge soon if members that started together each founded a cluster.
    hazelcast.wait.seconds.before.join: 0
    hazelcast.merge.first.run.delay.seconds: 5
    hazelcast.merge.next.run.delay.seconds: 5

    hazelcast.io.thread.count: 1
    hazelcast.event.thread.count: 1
    hazelcast.operation.thread.count: 2
    hazelcast.operation.generic.thread.count: 2
    hazelcast.operation.response.thread.count: 1
    hazelcast.health.monitoring.level: "OFF"
