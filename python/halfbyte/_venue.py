from halfbyte._cluster.engine import AnyEngine

Venue = AnyEngine
