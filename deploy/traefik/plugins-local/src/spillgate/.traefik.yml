displayName: Spillgate
type: middleware
import: spillgate
summary: Asks Spillgate about each request.
testData: {}
