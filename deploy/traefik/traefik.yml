# Traefik asks Spillgate about each request before passing it to the application.
#
#   spillgate serve --limit 100/min
#   cd deploy/traefik && traefik --configFile=traefik.yml
#
# If Spillgate has a token, start Traefik with the same SPILLGATE_TOKEN.

global:
  checkNewVersion: false
  sendAnonymousUsage: false

# Loaded from plugins-local/ in the working directory.
experimental:
  localPlugins:
    spillgate:
      moduleName: spillgate

entryPoints:
  web:
    address: 127.0.0.1:8000

providers:
  file:
    filename: routes.yml
