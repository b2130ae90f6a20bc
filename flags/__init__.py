"""The presets, as absl flagfiles. Installed as `tf_ptb.flags`."""
