"""The parts of bench/kv_peers.py."""
