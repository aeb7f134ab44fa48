"""`depthcal app`: a local web page for measuring in photos. Only `page` and `server` import Gradio."""
