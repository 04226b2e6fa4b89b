http:
  routers:
    application:
      rule: PathPrefix(`/`)
      middlewares: [spillgate]
      service: application

  middlewares:
    spillgate:
      plugin:
        spillgate:
          address: http://127.0.0.1:8080/v1/auth
          token: '{{ env "SPILLGATE_TOKEN" }}'

  services:
    application:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
