# Envoy on port 8000, in front of an application on port 3000, limited by Spillgate:
#
#   spillgate serve --grpc 127.0.0.1:8081 --envoy-config deploy/envoy/limits
#   envoy -c deploy/envoy/envoy.yaml
static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 8000 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: edge
                # Otherwise a client chooses its own remote_address, in X-Forwarded-For.
                use_remote_address: true
                # Otherwise //login and /x/../login miss their route, and its limit.
                normalize_path: true
                merge_slashes: true
                route_config:
                  virtual_hosts:
                    - name: application
                      domains: ["*"]
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            - actions: [{ remote_address: {} }]
                      # A route's own rate_limits take the place of those above.
                      routes:
                        - match: { path_separated_prefix: /login, case_sensitive: false }
                          route: { cluster: application }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions: [{ remote_address: {} }]
                                - actions:
                                    - generic_key: { descriptor_key: route, descriptor_value: login }
                                    - remote_address: {}
                        - match: { path_separated_prefix: /chat, case_sensitive: false }
                          route: { cluster: application }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions: [{ remote_address: {} }]
                                # Before the request: is anything left?
                                - actions:
                                    - generic_key: { descriptor_key: route, descriptor_value: chat }
                                    - remote_address: {}
                                  hits_addend: { number: 0 }
                                # After the response: charge what the application says it used.
                                - actions:
                                    - generic_key: { descriptor_key: route, descriptor_value: chat }
                                    - remote_address: {}
                                  hits_addend: { format: "%RESP(x-tokens-used)%" }
                                  apply_on_stream_done: true
                        - match: { prefix: / }
                          route: { cluster: application }
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: edge
                      # Spillgate answers within this time, from what it last saw if its store has not
                      # answered by then. The default of 20 ms leaves a store less time to be exact.
                      timeout: 0.25s
                      # With false, requests pass unlimited while Spillgate is away or refuses the call.
                      failure_mode_deny: false
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: { cluster_name: spillgate }
                          # If Spillgate has a token. Without one, this is ignored.
                          initial_metadata:
                            - { key: authorization, value: "Bearer %ENVIRONMENT(SPILLGATE_TOKEN)%" }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: application
      load_assignment:
        cluster_name: application
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 3000 }

    - name: spillgate
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # Shorter than Spillgate's own, so that no call meets a closing connection.
          common_http_protocol_options: { idle_timeout: 120s }
          explicit_http_config: { http2_protocol_options: {} }
      load_assignment:
        cluster_name: spillgate
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 8081 }
