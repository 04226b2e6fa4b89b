http:
  routers:
    application:
      rule: PathPrefix(`/`)
      middlewares: [add-token, spillgate, remove-token]
      service: application

  middlewares:
    spillgate:
      forwardAuth:
        address: http://127.0.0.1:8080/v1/auth
        # A client must not describe its own request.
        trustForwardHeader: false
        maxResponseBodySize: 65536
        # Traefik hands these to the application; it cannot add them to the response.
        authResponseHeaders: [RateLimit, RateLimit-Policy]

    # forwardAuth cannot add a header of its own, so these two lend it Spillgate's token.
    add-token:
      headers:
        customRequestHeaders:
          Spillgate-Token: '{{ env "SPILLGATE_TOKEN" }}'
    remove-token:
      headers:
        customRequestHeaders:
          Spillgate-Token: ""

  services:
    application:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
