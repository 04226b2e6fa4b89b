displayName: Spillgate
type: middleware
import: spillgate
summary: Does for Spillgate what forwardAuth leaves out.
testData: {}
