// Package spillgate does what forwardAuth leaves out. Traefik interprets it; there is nothing to build.
package spillgate

import (
	"context"
	"net/http"
	"strconv"
	"strings"
)

const remaining = "X-Ratelimit-Remaining"

var (
	standard = []string{"Ratelimit", "Ratelimit-Policy"}
	legacy   = []string{"X-Ratelimit-Limit", remaining, "X-Ratelimit-Reset"}
)

// Config says on which side of forwardAuth the middleware stands.
type Config struct {
	AfterAuth bool `json:"afterAuth"`
}

func CreateConfig() *Config { return &Config{} }

func New(_ context.Context, next http.Handler, config *Config, _ string) (http.Handler, error) {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if config.AfterAuth {
			r.Header.Del("Spillgate-Upgrade")
			report(next, w, r)
			return
		}
		// forwardAuth drops Upgrade, which a rule may match on.
		r.Header["Spillgate-Upgrade"] = r.Header["Upgrade"]
		next.ServeHTTP(w, r)
	}), nil
}

// report gives the client the headers that forwardAuth has put on the request.
func report(next http.Handler, w http.ResponseWriter, r *http.Request) {
	if strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		// A tunnel needs Traefik's own writer.
		add(w.Header(), r.Header)
		next.ServeHTTP(w, r)
		return
	}
	// An upgrade to HTTP/2 would carry requests past the policy.
	r.Header.Del("Upgrade")
	next.ServeHTTP(&reporter{ResponseWriter: w, ours: r.Header.Clone()}, r)
}

func add(response, ours http.Header) {
	for _, name := range standard {
		if value := ours.Get(name); value != "" {
			response.Add(name, value)
		}
	}
	// X-RateLimit-* can tell of only one limit: the one that has less left, or else ours.
	left, err := strconv.ParseUint(ours.Get(remaining), 10, 64)
	if err != nil {
		return
	}
	theirs, err := strconv.ParseUint(response.Get(remaining), 10, 64)
	if err != nil || left <= theirs {
		for _, name := range legacy {
			response.Set(name, ours.Get(name))
		}
	}
}

// reporter adds our headers once the application's are known. Traefik cannot flush a plugin's
// writer, so this flushes by itself, or streams would stall.
type reporter struct {
	http.ResponseWriter
	ours http.Header
}

func (w *reporter) WriteHeader(status int) {
	if status >= 200 {
		add(w.Header(), w.ours)
	}
	w.ResponseWriter.WriteHeader(status)
	if strings.HasPrefix(w.Header().Get("Content-Type"), "text/event-stream") {
		http.NewResponseController(w.ResponseWriter).Flush()
	}
}

func (w *reporter) Write(data []byte) (int, error) {
	count, err := w.ResponseWriter.Write(data)
	http.NewResponseController(w.ResponseWriter).Flush()
	return count, err
}
