http:
  routers:
    application:
      rule: PathPrefix(`/`)
      middlewares: [add-token, before-spillgate, spillgate, after-spillgate, remove-token]
      service: application

  middlewares:
    spillgate:
      forwardAuth:
        address: http://127.0.0.1:8080/v1/auth
        # A client must not describe its own request.
        trustForwardHeader: false
        maxResponseBodySize: 65536
        authResponseHeaders:
          [RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset]

    # Shows Spillgate the Upgrade header, which forwardAuth drops.
    before-spillgate:
      plugin:
        spillgate: { afterAuth: false }
    # Gives the client the headers above, which forwardAuth hands only to the application.
    after-spillgate:
      plugin:
        spillgate: { afterAuth: true }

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
