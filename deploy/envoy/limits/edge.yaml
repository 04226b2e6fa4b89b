# envoyproxy/ratelimit's format. The descriptors are those that ../envoy.yaml sends.
domain: edge
descriptors:
  # Each client address.
  - key: remote_address
    rate_limit:
      unit: minute
      requests_per_unit: 100

  # Each client address, on /login.
  - key: route
    value: login
    descriptors:
      - key: remote_address
        rate_limit:
          unit: hour
          requests_per_unit: 5
          # Spillgate's own: unlike a fixed window, it never admits 10 around the turn of an hour.
          algorithm: sliding-log

  # Each client address, in the tokens that /chat reports after each response.
  - key: route
    value: chat
    descriptors:
      - key: remote_address
        rate_limit:
          unit: day
          requests_per_unit: 10000
          algorithm: sliding-counter
