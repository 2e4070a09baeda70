"""Using a trained model on any cloud."""

from mmsparse.inference.loading import load_model
from mmsparse.inference.prediction import Prediction
from mmsparse.inference.predictor import Predictor

__all__ = ["Prediction", "Predictor", "load_model"]
