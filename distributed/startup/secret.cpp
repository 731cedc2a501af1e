#include <lockstep/distributed/startup/secret.h>

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <algorithm>
#include <array>
#include <memory>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

using SecretBits = std::array<uint8_t, 32>;

// Sealed bytes are the nonce, the ciphertext and the tag.
constexpr int kNonceBytes = 12;
constexpr int kTagBytes = 16;

void check_openssl(bool has_worked) {
  if (!has_worked) fail("OpenSSL has no random numbers, SHA-256 or AES, which a job's secret needs");
}

std::string hexadecimal_of(const SecretBits& bits) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const uint8_t byte : bits) text += {kDigits[byte / 16], kDigits[byte % 16]};
  return text;
}

SecretBits hmac_of(const std::string& key, std::string_view text) {
  SecretBits bits{};
  check_openssl(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
                     reinterpret_cast<const uint8_t*>(text.data()), text.size(), bits.data(), nullptr) != nullptr);
  return bits;
}

/// Writes the `tag` if it `encrypts`, and otherwise returns whether that is right.
bool run_cipher(const std::string& key, bool encrypts, const uint8_t* nonce, std::span<const uint8_t> input,
                uint8_t* output, uint8_t* tag) {
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> owner(EVP_CIPHER_CTX_new(),
                                                                              EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* const cipher = owner.get();
  int written = 0;
  check_openssl(cipher != nullptr && EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), nullptr, hmac_of(key, "seal").data(),
                                                       nonce, encrypts ? 1 : 0) == 1);
  if (!input.empty())
    check_openssl(EVP_CipherUpdate(cipher, output, &written, input.data(), static_cast<int>(input.size())) == 1);
  if (!encrypts) check_openssl(EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_SET_TAG, kTagBytes, tag) == 1);
  if (EVP_CipherFinal_ex(cipher, output + written, &written) != 1) return false;
  return !encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_GET_TAG, kTagBytes, tag) == 1;
}

}  // namespace

Secret Secret::checked(std::string text, std::string_view source) {
  constexpr size_t kShortest = 16;
  if (text.size() < kShortest) {
    fail("the secret in ", source, " must have ", kShortest,
         " characters or more. 'openssl rand -hex 32' prints a good one");
  }
  return Secret(std::move(text));
}

std::optional<Secret> Secret::given(const Environment& environment) {
  const std::optional<std::string> text = environment.text(kSecretVariable);
  return text ? std::optional(checked(*text, kSecretVariable)) : std::nullopt;
}

std::string Secret::sign(std::string_view text) const {
  return hexadecimal_of(hmac_of(key_, text));
}

bool Secret::has_signed(std::string_view text, std::string_view signature) const {
  const std::string right = sign(text);
  return signature.size() == right.size() && CRYPTO_memcmp(signature.data(), right.data(), right.size()) == 0;
}

std::vector<uint8_t> Secret::seal(std::span<const uint8_t> plain) const {
  std::vector<uint8_t> sealed(kNonceBytes + plain.size() + kTagBytes);
  uint8_t* const ciphertext = sealed.data() + kNonceBytes;
  check_openssl(RAND_bytes(sealed.data(), kNonceBytes) == 1 &&
                run_cipher(key_, /*encrypts=*/true, sealed.data(), plain, ciphertext, ciphertext + plain.size()));
  return sealed;
}

std::optional<std::vector<uint8_t>> Secret::unseal(std::span<const uint8_t> sealed) const {
  if (sealed.size() < kNonceBytes + kTagBytes) return std::nullopt;
  std::vector<uint8_t> plain(sealed.size() - kNonceBytes - kTagBytes);
  std::array<uint8_t, kTagBytes> tag{};
  std::ranges::copy(sealed.last(kTagBytes), tag.begin());
  if (!run_cipher(key_, /*encrypts=*/false, sealed.data(), sealed.subspan(kNonceBytes, plain.size()), plain.data(),
                  tag.data())) {
    return std::nullopt;
  }
  return plain;
}

std::string random_token() {
  SecretBits bits{};
  check_openssl(RAND_bytes(bits.data(), static_cast<int>(bits.size())) == 1);
  return hexadecimal_of(bits);
}

}  // namespace lockstep::detail
